from headrace.stream.gather_twin import copy_rows as copy_rows
