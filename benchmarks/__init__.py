"""Times cumoe beside its peers: `python -m benchmarks`. The method is in docs/performance.md.

What is measured    suites/, problems, layers, steps, formats, router, skews, ours, peers/
How it is measured  timing, measure, ceilings
Who runs when       run, workers, preload, watchdog, machine, lazy
What comes out      report, tables, summary, chart, docs

Only the worker processes need torch and a GPU, so a saved run can be rendered anywhere.
"""
