import sys

from fuser_dist.cli.main import main

sys.exit(main())
