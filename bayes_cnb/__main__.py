"""`python -m bayes_cnb` is the `bayes-cnb` command."""

from bayes_cnb.cli import main

raise SystemExit(main())
