"""What operators see, from the database alone. The commands, the export and the console all show these views."""
