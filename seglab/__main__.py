"""`python -m seglab` is the `seglab` program."""

from seglab.cli.main import main

if __name__ == "__main__":
    main()
