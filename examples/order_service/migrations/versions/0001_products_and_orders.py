"""Products and orders, and two things to sell."""

import sqlalchemy as sa
from alembic import op

revision = "0001"
down_revision = None


def upgrade() -> None:
    products = op.create_table(
        "products",
        sa.Column("sku", sa.String, primary_key=True),
        sa.Column("cents", sa.Integer, nullable=False),
        sa.Column("stock", sa.Integer, nullable=False),
    )
    op.create_table(
        "orders",
        sa.Column("id", sa.Uuid, primary_key=True),
        sa.Column("sku", sa.String, sa.ForeignKey("products.sku"), nullable=False),
        sa.Column("quantity", sa.Integer, nullable=False),
        sa.Column("card", sa.String, nullable=False),
        sa.Column("cents", sa.Integer, nullable=False),
        sa.Column("status", sa.String, nullable=False),
        sa.Column("charge_id", sa.String),
    )
    op.bulk_insert(products, [{"sku": "mug", "cents": 900, "stock": 50}, {"sku": "desk", "cents": 60_000, "stock": 20}])


def downgrade() -> None:
    op.drop_table("orders")
    op.drop_table("products")
