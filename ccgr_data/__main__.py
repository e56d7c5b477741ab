"""`python -m ccgr_data` is `ccgr`, in the form that `torchrun -m` needs."""

from ccgr_data.cli import main

if __name__ == "__main__":
    main()
