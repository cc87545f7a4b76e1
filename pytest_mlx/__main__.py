import sys

from pytest_mlx.cli import main

sys.exit(main())
