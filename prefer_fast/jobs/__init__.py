"""Long runs over many images: shared between ranks, resumable, and streamed in input order."""
