"""The shop over HTTP: `uvicorn models.shop:app`, with the server's URL in REDIS_OM_URL. models/worker.py ships."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import aclosing, asynccontextmanager, nullcontext
from decimal import Decimal
from typing import Annotated, cast

import pydantic
from fastapi import Depends, FastAPI, Header, HTTPException, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse
from pydantic import BaseModel

from models import Client, Order
from models.sales import Line, Payment, Product, Shipment
from rlj_om import (
    ConflictError,
    IntegrityError,
    NotFoundError,
    Page,
    QueryError,
    RljError,
    aconsume,
    atomic,
    desc,
    func,
    using,
)

_log = logging.getLogger(__name__)


async def tenant(x_shop: Annotated[str | None, Header(pattern="^[a-z0-9-]{1,40}$")] = None) -> AsyncIterator[None]:
    """Serve the request from its shop's own tables. The header is trusted, so a gateway must set it."""
    with using(prefix=x_shop) if x_shop else nullcontext():
        yield


async def mail_shipments(send: Callable[[str], Awaitable[None]], follow: bool = True) -> None:
    """Send a mail for each shipment that has left, whichever program sent it. After a crash, one may be repeated."""
    async with aclosing(aconsume(Shipment, "mailer", follow=follow)) as changes:
        async for change in changes:
            if change.new and change.new.state == "sent" and "state" in change.fields:
                await send(f"Your order {change.new.orderid} is on its way.")


async def _print_mail(text: str) -> None:
    print("Mail:", text, flush=True)


async def _keep_mailing(shop: str) -> None:
    """Send one shop's mail for as long as the application runs. A mail that has failed is tried again."""
    with using(prefix=shop) if shop else nullcontext():
        while True:
            try:
                await mail_shipments(_print_mail)
            except Exception:
                _log.exception("Sending mail failed")
                await asyncio.sleep(5)


@asynccontextmanager
async def lifespan(_: FastAPI) -> AsyncIterator[None]:
    """Send the mail of the shops that SHOPS lists, or else of the default one. One process at a time does so."""
    mailers = [asyncio.create_task(_keep_mailing(shop)) for shop in os.environ.get("SHOPS", "").split(",")]
    yield
    for mailer in mailers:
        mailer.cancel()
    await asyncio.gather(*mailers, return_exceptions=True)


app = FastAPI(title="Shop", lifespan=lifespan, dependencies=[Depends(tenant)])


class Basket(BaseModel):
    """What a client wants to buy."""

    clientid: int
    items: dict[str, pydantic.PositiveInt] = pydantic.Field(min_length=1, max_length=100)  # quantities by SKU


class Revenue(BaseModel):
    """One client's number of orders, and their total."""

    client: int
    name: str
    orders: int
    revenue: Decimal


class Repricing(BaseModel):
    """A change to an order's total."""

    was: Decimal  # the total that the caller last saw
    total: Decimal


@app.exception_handler(NotFoundError)
@app.exception_handler(ConflictError)
@app.exception_handler(IntegrityError)
@app.exception_handler(QueryError)
def refusal(request: Request, exception: Exception) -> JSONResponse:
    """Answer with 404 for a missing row, 400 for a bad cursor, and 409 for a conflict or a broken constraint."""
    error = cast(RljError, exception)
    body = {"detail": str(error), "model": error.model and error.model.__name__, "fields": error.fields}
    return JSONResponse(
        body, 404 if isinstance(error, NotFoundError) else 400 if isinstance(error, QueryError) else 409
    )


@app.get("/clients")
async def list_clients(cursor: str | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 100) -> Page[Client]:
    """Return a page of clients, each with their orders."""
    return await Client.find().include(Client.orders).apaginate(limit, cursor)


@app.get("/clients/{id}")
async def get_client(id: int) -> Client:
    return await Client.find(Client.id == id).include(Client.orders).afirst()


@app.post("/clients", status_code=201)
async def add_client(client: Client) -> Client:
    return await Client.acreate(**client.model_dump(exclude_unset=True))


@app.delete("/clients/{id}", status_code=204)
async def delete_client(id: int) -> None:
    if not await Client.adelete(id):
        raise HTTPException(404, f"There is no client {id}.")


@app.get("/orders/live")
async def live_orders(limit: Annotated[int, Query(ge=1, le=100)] = 20) -> StreamingResponse:
    """Send the latest checked-out orders and how far each has got, as a server-sent event, and again at each change.

    It watches their shipments. Order is shared with redis-om, whose writes a watch would miss.
    """
    latest = Shipment.find().sort_by(desc(Shipment.id)).limit(limit).select(Shipment.orderid, Shipment.state)
    answers = latest.awatch()  # it keeps this request's shop

    async def events() -> AsyncIterator[bytes]:
        async with aclosing(answers):
            async for rows in answers:
                orders = [{"id": orderid, "state": state} for orderid, state in rows]
                yield b"data: %b\n\n" % json.dumps(orders).encode()

    return StreamingResponse(events(), media_type="text/event-stream", headers={"Cache-Control": "no-store"})


@app.post("/orders", status_code=201)
async def add_order(order: Order) -> Order:
    return await Order.acreate(**order.model_dump(exclude_unset=True))


@app.patch("/orders/{id}")
async def reprice_order(id: int, change: Repricing) -> Order:
    """Change an order's total, unless it has changed since the caller saw it."""
    order = await Order.aget(id)
    if order.total != change.was:
        raise ConflictError(f"The total of order {id} is now {order.total}.")
    await order.aupdate(total=change.total)  # ConflictError too, if it has changed since the line above
    return order


@app.delete("/orders/{id}", status_code=204)
async def delete_order(id: int) -> None:
    if not await Order.adelete(id):
        raise HTTPException(404, f"There is no order {id}.")


@app.put("/products")
async def put_product(product: Product) -> Product:
    return await product.asave()


@app.post("/checkout", status_code=201)
@atomic
async def check_out(basket: Basket) -> Order:
    """Take the whole basket from stock and make an order of it, or do neither."""
    products = {await _take_from_stock(sku, quantity) for sku, quantity in basket.items.items()}
    total = sum((price * basket.items[sku] for sku, price in products), Decimal(0))
    order = await Order.acreate(clientid=basket.clientid, name=", ".join(basket.items), total=total)
    await Line.aadd(Line(orderid=order.id, sku=sku, quantity=basket.items[sku], price=price) for sku, price in products)
    return order


async def _take_from_stock(sku: str, quantity: int) -> tuple[str, Decimal]:
    """Lower a product's stock, and return its SKU and price. Refuse if too few are left."""
    product = await Product.aget(sku)
    if product.stock < quantity:
        raise HTTPException(409, f"Only {product.stock} of {sku} are left.")
    await product.aupdate(stock=product.stock - quantity)
    return sku, product.price


@app.post("/orders/{id}/payment", status_code=201)
@atomic
async def pay(id: int, idempotency_key: Annotated[str, Header(min_length=1, max_length=100)]) -> Payment:
    """Pay for an order and queue its shipment, once. A request that is sent again gets the first one's answer."""
    order = await Order.aget(id)
    payment = await Payment.aupsert(Payment(request=idempotency_key, orderid=id, amount=order.total), update={})
    if payment.orderid != id:
        raise HTTPException(422, "That Idempotency-Key was used for another order.")
    await Shipment.aupsert(Shipment(orderid=id), on="orderid", update={})
    return payment


@app.get("/revenue")
async def revenue_per_client() -> list[Revenue]:
    """Return every client's revenue, the highest first."""
    revenue = func.sum(Order.total)
    query = Client.find().left_join(Client.orders).group_by(Client.id).sort_by(desc(revenue))
    rows = await query.select(Client.id, Client.name, func.count(Order.id), revenue).aall()
    return [Revenue(client=id, name=name, orders=count, revenue=total or Decimal(0)) for id, name, count, total in rows]
