import sys

from tchebisr.cli.main import main

sys.exit(main())
