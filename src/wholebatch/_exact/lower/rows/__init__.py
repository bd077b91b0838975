"""Makes one node of each run of operators that treat rows alone, before the step is planned.

Norms, rotary embeddings, gated activations and cross-entropy are a dozen passes each as models write them, and autograd
saves several of their results in float32. As one kernel they make one pass, and backward computes again what it would
have loaded. The planner is shown the graph as it then is, so it leaves no room for values that are never written.
"""
