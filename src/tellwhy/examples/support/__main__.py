import os

import uvicorn

from tellwhy.examples.support import agent, shop
from tellwhy.examples.support.app import application

print(f"Log in as customer-1, with the password {shop.password}", flush=True)
uvicorn.run(application(agent, shop), port=int(os.environ.get("PORT", "8000")))
