"""The shop over HTTP: `uvicorn models.shop:app`, with the server's URL in REDIS_OM_URL."""

from decimal import Decimal
from typing import Annotated

from fastapi import FastAPI, HTTPException, Query, Request
from fastapi.responses import JSONResponse
from pydantic import BaseModel

from models import Client, Order
from rlj_om import ConflictError, IntegrityError, NotFoundError, desc, func

app = FastAPI(title="Shop")


class Revenue(BaseModel):
    client: int
    name: str
    orders: int
    revenue: Decimal


class Repricing(BaseModel):
    was: Decimal  # the total that the caller last saw
    total: Decimal


@app.exception_handler(NotFoundError)
def not_found(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 404)


@app.exception_handler(ConflictError)
@app.exception_handler(IntegrityError)
def conflict(request: Request, error: Exception) -> JSONResponse:
    return JSONResponse({"detail": str(error)}, 409)


@app.get("/clients")
async def list_clients(
    offset: Annotated[int, Query(ge=0)] = 0, limit: Annotated[int, Query(ge=1, le=1000)] = 100
) -> list[Client]:
    return await Client.find().include(Client.orders).sort_by(Client.id).apage(offset, limit)


@app.get("/clients/{id}")
async def get_client(id: int) -> Client:
    return await Client.find(Client.id == id).include(Client.orders).afirst()


@app.post("/clients", status_code=201)
async def add_client(client: Client) -> Client:
    if not await client.asave(nx=True):
        raise HTTPException(409, f"There is a client {client.id} already.")
    return client


@app.delete("/clients/{id}", status_code=204)
async def delete_client(id: int) -> None:
    if not await Client.adelete(id):
        raise HTTPException(404, f"There is no client {id}.")


@app.post("/orders", status_code=201)
async def add_order(order: Order) -> Order:
    if not await order.asave(nx=True):
        raise HTTPException(409, f"There is an order {order.id} already.")
    return order


@app.patch("/orders/{id}")
async def reprice_order(id: int, change: Repricing) -> Order:
    order = await Order.aget(id)
    if order.total != change.was:
        raise ConflictError(f"The total of order {id} is now {order.total}.")
    await order.aupdate(total=change.total)  # ConflictError too, if it has changed since the line above
    return order


@app.delete("/orders/{id}", status_code=204)
async def delete_order(id: int) -> None:
    if not await Order.adelete(id):
        raise HTTPException(404, f"There is no order {id}.")


@app.get("/revenue")
async def revenue_per_client() -> list[Revenue]:
    revenue = func.sum(Order.total)
    query = Client.find().left_join(Order).group_by(Client.id).sort_by(desc(revenue))
    rows = await query.select(Client.id, Client.name, func.count(Order.id), revenue).aall()
    return [Revenue(client=id, name=name, orders=count, revenue=total or Decimal(0)) for id, name, count, total in rows]
