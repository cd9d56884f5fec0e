"""`python -m jaxcube` is the `jaxcube` command."""

from jaxcube.cli import main

if __name__ == "__main__":
    main()
