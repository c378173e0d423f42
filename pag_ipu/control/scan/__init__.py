"""`pag.scan`: its public function, its primitive and derivatives, and its form as PopXL's `repeat`."""
