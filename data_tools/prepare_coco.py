"""The same as `cafegan prepare coco`."""

import sys

from cafegan.cli.main import main

if __name__ == "__main__":
    sys.exit(main(["prepare", "coco", *sys.argv[1:]]))
