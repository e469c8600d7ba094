"""What long jobs stand on: devices, ranks, threads, files and progress bars."""
