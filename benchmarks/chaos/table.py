"""The application's own table, in the journal's database. It has no unique column that could hide a duplicate."""

from __future__ import annotations

import psycopg

from benchmarks.service import Entry

INSERT = "INSERT INTO application (subject, leg) VALUES (%s, %s)"


def create(url: str) -> None:
    with psycopg.connect(url) as connection:
        connection.execute("CREATE TABLE application (n bigserial, subject text NOT NULL, leg text NOT NULL)")


def read(url: str) -> list[Entry]:
    with psycopg.connect(url) as connection:
        rows = connection.execute("SELECT subject, leg FROM application ORDER BY n")
        return [Entry(f"{subject}/{leg}", leg, {}, None, None) for subject, leg in rows]
