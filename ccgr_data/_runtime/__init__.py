"""What any program needs: threads, processes, ranks, devices, files and progress."""
