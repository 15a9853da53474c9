"""The same as `cafegan train`."""

import sys

from cafegan.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["train", *sys.argv[1:]]))
