"""Makes one program of a graph that holds `backward`, clipping or the step of an optimizer.

Dynamo leaves each of those as one node, an *operation*. The ordinary nodes between operations form
*sections*, which AOTAutograd traces as usual. An operation's Python code is then run on tensors and
numbers that only record what is done with them, and the result is linked with the sections.
"""
