"""What only CCGR's download needs: its layouts, its size and its table of subjects."""
