"""A whole loss and its gradients in about ten launches, whatever its options.

At everyday sizes Python's time for launching is all that counts. So each step is one allocation or one launch,
which ``tape`` can replay.
``call``, ``exact`` and ``random`` launch; the other files hold kernels.
"""
