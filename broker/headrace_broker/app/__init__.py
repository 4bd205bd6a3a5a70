"""Starting, running and stopping a broker. Read `broker.py` first.

serve_command    the `headrace serve` command
broker           one broker process, from start to stop
shards           the supervisor of several broker processes on one host
host_resources   the data folder's lock, sockets and the open-file limit
ports            listeners and their advertised addresses
exposure         start-up checks of the security settings
metadata_store   the choice between SQLite and etcd
data_folder      recovery of what the last run left
assembly         construction of a `Node` from its parts
cluster_member   joining the cluster, and controlled shutdown
rollout          rolling updates on Kubernetes (a separate program)
"""
