"""The same as `cafegan prepare cub`."""

import sys

from cafegan.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare", "cub", *sys.argv[1:]]))
