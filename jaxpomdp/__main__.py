from jaxpomdp.cli import main

main()
