"""The compatibility table: its rows, its rules and the recorded builds."""
