import sys

from corepair.agents.node.main import main

sys.exit(main())
