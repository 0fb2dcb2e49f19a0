"""The intermediate representation: index maps, guards, kernel values, and a whole fusion."""
