"""One file an operator: check the arguments, get a plan, run it.

Under `torch.compile` each operator appears as one custom op. Eager calls skip the dispatcher.
"""
