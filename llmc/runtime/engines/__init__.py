"""One module per engine. A vendor's package is imported only when its engine is used."""
