"""What scoring gives: figures, tables, plots and files. Only `failures` needs torch."""
