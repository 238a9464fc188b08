"""LoRA on the experts: what a route's adapter adds to a projection, whatever the weights' format.

Routes that share an expert and an adapter form *strips*. `shrink` multiplies a strip by its A, and
`expand` the result by its B, which gives each route a *delta*. The up projection's epilogue adds
its deltas ahead of the activation, and those of the down projection are combined onto the output.
No stage reads or writes anything for a token without an adapter.
"""
