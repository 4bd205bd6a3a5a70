"""The flow store: content-addressed files, cached results and the records of runs.

A store is a folder with a SQLite index. The files themselves are in a *back end*: the store's own
`contents/` folder, another folder, or S3.

Read `index.py` first, for the tables and the ordering rules. `store.py` assembles the parts.
"""
