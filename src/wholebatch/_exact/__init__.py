"""`Exact`: a model is captured as a graph, its batch axis is followed, and it runs stage by stage."""
