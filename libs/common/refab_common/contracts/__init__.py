"""The messages and models that services, workers and clients exchange. No scheduling decisions are made here."""
