"""Back ends, PyTorch's modes, scratch memory and checks of arguments."""
