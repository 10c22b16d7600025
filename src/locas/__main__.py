"""`python -m locas` is the `locas` command."""

from locas.cli import main

if __name__ == "__main__":
    main()
