"""What a flow is: its file, its operations, and the graph that they make."""
