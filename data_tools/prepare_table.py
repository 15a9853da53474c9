"""The same as `cafegan prepare table`."""

import sys

from cafegan.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare", "table", *sys.argv[1:]]))
