"""Reading files for `headrace load`, and writing them for `headrace export`.

Start with `inputs.py`. A load makes two passes over its files. The first, the *survey*, validates
every row and infers the column types, so that nothing is written if any file is bad. The second
converts the rows to Arrow, and `loading.py` writes them to the topic.

`detection.py` picks a reader for each path, and `input.py` has the protocol that readers implement.
Exports start in `outputs.py`.
"""
