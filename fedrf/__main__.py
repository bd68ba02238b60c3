"""``python -m fedrf`` is ``fedrf``."""

import sys

from fedrf.cli import main

if __name__ == "__main__":
    sys.exit(main())
