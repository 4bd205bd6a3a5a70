"""What flows keep: contents in a back end, and an index of them and of runs in a folder."""
