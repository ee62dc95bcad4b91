"""SQLAlchemy's ORM, with a session for each unit of work."""

from decimal import Decimal

from sqlalchemy import ForeignKey, Numeric, bindparam, create_engine, exists, func, select, text
from sqlalchemy.orm import DeclarativeBase, Mapped, Session, mapped_column


class Base(DeclarativeBase):
    pass


class Client(Base):
    __tablename__ = "client"
    id: Mapped[int] = mapped_column(primary_key=True)
    name: Mapped[str] = mapped_column(index=True)


class Order(Base):
    __tablename__ = "order"
    id: Mapped[int] = mapped_column(primary_key=True)
    clientid: Mapped[int | None] = mapped_column(ForeignKey("client.id"), index=True)
    name: Mapped[str]
    total: Mapped[Decimal] = mapped_column(Numeric(12, 2), index=True)


JOIN = select(Client, Order).outerjoin(Order)
ONE_CLIENT = JOIN.where(Client.id == bindparam("key"))


class Contestant:
    Client, Order = Client, Order

    def __init__(self, url):
        self.engine = create_engine(url)
        Base.metadata.create_all(self.engine)

    def load(self, clients, orders):
        with Session(self.engine) as session, session.begin():
            for rows in (clients, orders):
                session.add_all(rows)
                session.flush()
            session.execute(text("analyze"))

    def _all(self, query, **values):
        with Session(self.engine) as session:
            return session.execute(query, values).all()

    def join(self):
        return self._all(JOIN)

    def one_client(self, key):
        return self._all(ONE_CLIENT, key=key)

    def revenue(self):
        return self._all(select(Order.clientid, func.sum(Order.total)).group_by(Order.clientid))

    def idle_clients(self):
        with Session(self.engine) as session:
            return session.scalars(select(Client).where(~exists().where(Order.clientid == Client.id))).all()
