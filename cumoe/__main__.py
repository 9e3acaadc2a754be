"""`python -m cumoe`."""

import sys

from .cli import main

sys.exit(main())
