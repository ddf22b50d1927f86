"""Setting runs beside each other and beside their card's specification. It reads rows, never the database."""
