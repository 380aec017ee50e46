"""What services, workers and clients say to each other. No policy lives here."""
