"""The pass that finds products which feed products, and keeps what lies between them out of memory.

No code here knows attention. `plane` finds the values of a product's size that follow it, and their
*sinks*: the reductions and products that consume them. `reading` writes each sink as an expression,
and `online` is the algebra that frees it from waiting for a row's statistics. `sweeps` gathers the
sinks that one pass over the scores can serve, `shaping` makes each sweep a `Chain`, and `driver`
puts those in the graph.
"""
