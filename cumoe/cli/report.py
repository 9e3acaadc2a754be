"""How the commands print."""


def say(label: str, *lines: str) -> None:
    """Print `lines` in a column beside their label."""
    for index, line in enumerate(lines):
        print(f"{'' if index else label:<10}{line}", flush=True)
