"""Creating runs, scheduling their steps, and reporting on them.

Read `driver.py` first, for the scheduling loop. `launch.py` creates the runs that it executes, and
`recipes.py` defines the cache key.
"""
