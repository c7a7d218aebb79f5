import sys

from pathnet.cli.main import main

sys.exit(main())
