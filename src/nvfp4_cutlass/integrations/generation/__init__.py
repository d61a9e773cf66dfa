"""Makes transformers' generate() replay one CUDA graph for each token.

hooks.py   takes over the model's call for each new token, and nothing else of generate()
step.py    one such call, with inputs and a cache at fixed addresses
trace.py   the model's own forward, as a graph of operators
fusion.py  joins products in that graph, by their data flow and not by their names
segments.py  compiles what lies between the products, once for all layers
"""
