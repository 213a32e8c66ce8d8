"""Finds the modules and the costs inside a graph that Inductor compiled. `Plan` is the entry point.

Only what outlives a compile is read: the generated code, the printed graph, and Dynamo's graph. So
it makes no difference whether the cache was hit, or whether a profile ran during the compile.

A *product* here is a matrix multiplication, a convolution or attention. A *fused op* is a function
that Inductor generated from one or more nodes of the graph.
"""
