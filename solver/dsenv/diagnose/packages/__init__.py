"""Find faults between Python packages: by the table's rules, by what an error says, and by a traceback's shape."""
