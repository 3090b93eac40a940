import sys

from jaxpomdp.cli import main

sys.exit(main())
